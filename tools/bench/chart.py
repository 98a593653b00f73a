"""The benchmark's chart."""

_OURS, _THEIRS = "#0b5cad", "#a9b2bb"


def draw(panels, path):
    """A panel is a title, a unit, and each peer's median, least and most in that unit."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kernelcache", "font.size": 10}
    figure, grid = pyplot.subplots(-(-len(panels) // 2), 2, figsize=(9, 2 * -(-len(panels) // 2)), layout="constrained")
    for axes, (title, unit, bars) in zip(grid.flat, panels):
        medians, least, most = zip(*bars.values())
        spread = [[a - b for a, b in zip(medians, least)], [a - b for a, b in zip(most, medians)]]
        colours = [_OURS if who == "kernelcache" else _THEIRS for who in bars]
        drawn = axes.barh(list(bars), medians, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        axes.bar_label(drawn, [f"{value:.3g} {unit}" for value in medians], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, max(most) * 1.25), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if str(path).endswith(".svg") else None)
