"""The routing picture: expert load by layer before and after training, beside the loss curve. Plain SVG."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

_SIDE, _LEFT, _TOP, _PITCH = 240, 48, 34, 304
# From unused, through an even share, to four times it.
_COLOURS = ("#08306b", "#2171b5", "#6baed6", "#c6dbef", "#f5f5f5", "#fdd0a2", "#fd8d3c", "#d94801", "#7f2704")
_MAX_POINTS = 400


def draw(before: Tensor, after: Tensor, losses: Sequence[tuple[int, float]]) -> str:
    """Counts are `[layers, E]`; `losses` are (step, loss)."""
    panels = [_heat_map(before, "Expert load, first step"), _heat_map(after, "Expert load, last steps"), _curve(losses)]
    body = [
        f'<g transform="translate({_LEFT + index * _PITCH},{_TOP})">{panel}</g>' for index, panel in enumerate(panels)
    ]
    key = "".join(f'<rect x="{i * 22}" width="22" height="10" fill="{colour}"/>' for i, colour in enumerate(_COLOURS))
    key += _text(-6, 9, "¼ or less", "end") + _text(204, 9, "4× an even share or more", "start")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {3 * _PITCH} 336" '
        f'font-family="sans-serif" font-size="11">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(body)}'
        f'<g transform="translate(190,314)">{key}</g></svg>\n'
    )


def _text(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _frame(title: str, across: tuple[object, str, object], down: tuple[object, str, object]) -> str:
    parts = [f'<rect width="{_SIDE}" height="{_SIDE}" fill="none" stroke="#888"/>', _text(_SIDE / 2, -12, title)]
    parts += [_text(x, _SIDE + 16, words) for x, words in zip((4, _SIDE / 2, _SIDE - 4), across, strict=True)]
    return "".join(parts + [_text(-6, y, words, "end") for y, words in zip((9, _SIDE / 2, _SIDE), down, strict=True)])


def _heat_map(counts: Tensor, title: str) -> str:
    layers, experts = counts.shape
    shares = counts.double() / counts.double().mean(1, keepdim=True).clamp(min=1e-9)
    cells = defaultdict(list)
    for layer, row in enumerate((2 * shares.log2()).clamp(-4, 4).round().long().tolist()):
        for expert, level in enumerate(row):
            cells[_COLOURS[level + 4]].append(f"M{expert} {layer}h1v1h-1z")
    paths = "".join(f'<path fill="{colour}" d="{"".join(squares)}"/>' for colour, squares in cells.items())
    grid = f'<g transform="scale({_SIDE / experts},{_SIDE / layers})" shape-rendering="crispEdges">{paths}</g>'
    return grid + _frame(title, (0, "expert", experts - 1), (0, "layer", layers - 1))


def _curve(losses: Sequence[tuple[int, float]]) -> str:
    shown = [point for point in losses[:: len(losses) // _MAX_POINTS + 1] if abs(point[1]) < float("inf")] or [(0, 0.0)]
    last, top = max(shown[-1][0], 1), max(max(loss for _, loss in shown), 1e-9)
    points = " ".join(f"{step / last * _SIDE:.1f},{(1 - loss / top) * _SIDE:.1f}" for step, loss in shown)
    style = 'fill="none" stroke="#2171b5" stroke-width="2" stroke-linecap="round"'
    line = f'<polyline points="{points} {points.rpartition(" ")[2]}" {style}/>'
    return line + _frame("Training loss", (0, "step", last), (f"{top:.3g}", "loss", 0))
