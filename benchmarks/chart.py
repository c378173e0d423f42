"""Each ratio as a bar."""

from matplotlib.figure import Figure


def draw(rows, title, path):
    figure = Figure((8, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["label"] for row in rows], [row["ratio"] for row in rows], color="#3b7dd8")
    axes.bar_label(bars, [f"{row['ratio']:.2f} of {row['peer']}" for row in rows], padding=4)
    axes.axvline(1, color="silver", zorder=0)
    axes.set(title=title, xlabel="ours / the peer's; less is better")
    axes.set_xlim(0, max(row["ratio"] for row in rows) + 0.6)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
