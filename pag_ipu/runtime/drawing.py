"""A report as one HTML page with inline SVG, and no script."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from html import escape
from typing import Mapping, Sequence

from pag_ipu.core.record import Node, Value

_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em auto; max-width: 70em; padding: 0 1em; color: #222 }
table { border-collapse: collapse } th, td { padding: .2em .8em; text-align: left; border-bottom: 1px solid #ddd }
td { overflow-wrap: anywhere } td.number { text-align: right; font-variant-numeric: tabular-nums }
svg text { font-size: 11px } .scroll { overflow: auto; max-height: 50em; border: 1px solid #ddd }
.forward { fill: #dbe9f6; background: #dbe9f6 } .backward { fill: #fbe3cd; background: #fbe3cd }
.update { fill: #dff0d8; background: #dff0d8 } .edge { fill: none; stroke: #999; stroke-opacity: .6 }
"""
_LINE_COLOURS = ("#1f5fa0", "#b3541e", "#2e7d32", "#7b3294")
_MOST_BOXES = 2000
_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW = 170, 32, 184, 52


def page(
    note: str,
    tables: Mapping[str, Sequence[Sequence[object]]],
    nodes: Sequence[Node],
    phases: Sequence[str],
    memory: Sequence[Counter[int]],
) -> str:
    legend = " ".join(f'<span class="{phase}">&nbsp;{phase}&nbsp;</span>' for phase in dict.fromkeys(phases))
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>pag_ipu report</title>',
            f"<style>{_STYLE}</style><h1>pag_ipu report</h1><p>{escape(note)}</p>",
            f"<h2>Live memory over time</h2><p>{legend}</p>{_memory_chart(memory, phases)}",
            *[f"<h2>{escape(title)}</h2>{_table(rows)}" for title, rows in tables.items()],
            f"<h2>Graph</h2><p>{legend} Point at a box for its line.</p>{_graph(nodes, phases)}</html>",
        ]
    )


def _table(rows: Sequence[Sequence[object]]) -> str:
    def cell(content: object) -> str:
        return f'<td class="number">{content:,}' if isinstance(content, int) else f"<td>{escape(str(content))}"

    header = "".join(f"<th>{escape(str(title))}" for title in rows[0])
    return f"<table><tr>{header}" + "".join("<tr>" + "".join(map(cell, row)) for row in rows[1:]) + "</table>"


def _memory_chart(memory: Sequence[Counter[int]], phases: Sequence[str]) -> str:
    left, width, top, height = 90, 800, 20, 200
    peak = max(max(moment.values(), default=0) for moment in memory) or 1
    step, start, parts = width / len(memory), 0, []
    for phase, run in itertools.groupby(phases):
        count = len(list(run))
        x = left + start * step
        parts.append(f'<rect class="{phase}" x="{x:.1f}" y="{top}" width="{count * step:.1f}" height="{height}"/>')
        start += count
    for ipu in sorted({ipu for moment in memory for ipu in moment}):
        colour = _LINE_COLOURS[ipu % len(_LINE_COLOURS)]
        levels = [top + height * (1 - moment[ipu] / peak) for moment in memory]
        path = "".join(f"V{level:.1f}H{left + place * step:.1f}" for place, level in enumerate(levels, 1))
        parts.append(f'<path d="M{left} {levels[0]:.1f}{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<text x="{left + width + 6}" y="{levels[-1]:.1f}" fill="{colour}">IPU {ipu}</text>')
    for share in (0, 0.5, 1):
        y = top + height * (1 - share) + 4
        parts.append(f'<text x="{left - 6}" y="{y}" text-anchor="end">{round(peak * share):,} B</text>')
    parts.append(f'<text x="{left}" y="{top + height + 16}">ops, in the order in which they run</text>')
    return f'<svg viewBox="0 0 {left + width + 60} {top + height + 24}" role="img">{"".join(parts)}</svg>'


def _shortened(text: str) -> str:
    return escape(text if len(text) <= 27 else text[:26] + "\N{HORIZONTAL ELLIPSIS}")


def _graph(nodes: Sequence[Node], phases: Sequence[str]) -> str:
    """A box for each op as the user wrote it, below those that it reads."""
    runs = [list(run) for _, run in itertools.groupby(zip(nodes, phases), lambda pair: pair[0].origin)]
    corners: dict[Value, tuple[int, int]] = {}
    filled: Counter[int] = Counter()
    edges, boxes = [], []
    for run in runs[:_MOST_BOXES]:
        last, phase = run[-1]
        sources = {corners[value] for node, _ in run for value in node.inputs if value in corners}
        y = max([source_y + _ROW for _, source_y in sources], default=8)
        x = 8 + filled[y] * _COLUMN
        filled[y] += 1
        corners.update({output: (x, y) for node, _ in run for output in node.outputs})
        for source_x, source_y in sorted(sources):
            x0, y0, x1 = source_x + _BOX_WIDTH // 2, source_y + _BOX_HEIGHT, x + _BOX_WIDTH // 2
            bow = min((y - y0 - _ROW + _BOX_HEIGHT) // 2, 260)
            edges.append(f'<path class="edge" d="M{x0} {y0}C{x0 + bow} {y0 + 12} {x1 + bow} {y - 12} {x1} {y}"/>')
        results = ", ".join(map(str, last.outputs))
        boxes.append(
            f'<g transform="translate({x} {y})"><title>{escape(f"{last.origin}: {results}")}</title>'
            f'<rect class="{phase}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="4"/>'
            f'<text x="6" y="13">{_shortened(last.origin.title)}</text>'
            f'<text x="6" y="27" fill="#555">{_shortened(os.path.basename(last.origin.line))}</text></g>'
        )
    width, height = max(filled.values(), default=0) * _COLUMN + 220, max(filled, default=0) + _ROW
    cut = f"<p>The first {_MOST_BOXES:,} of {len(runs):,} ops are drawn.</p>" * (len(runs) > _MOST_BOXES)
    return f'{cut}<div class="scroll"><svg width="{width}" height="{height}">{"".join(edges + boxes)}</svg></div>'
