"""Each ratio as a bar, beside its target."""

from matplotlib.figure import Figure


def draw(rows, title, path):
    figure = Figure((8, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [row["label"] for row in rows]
    colours = ["#3b7dd8" if row["met"] else "#e08a2e" for row in rows]
    axes.barh(labels, [row["ratio"] for row in rows], color=colours)
    axes.scatter([row["target"] for row in rows], labels, marker="|", s=260, color="black", label="target", zorder=3)
    for place, row in enumerate(rows):
        axes.text(max(row["ratio"], row["target"]) + 0.03, place, f"{row['ratio']:.2f} of {row['peer']}", va="center")
    axes.set(title=title, xlabel="ours / the peer's; less is better, and orange misses its target")
    axes.set_xlim(0, max(max(row["ratio"], row["target"]) for row in rows) + 0.6)
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)
