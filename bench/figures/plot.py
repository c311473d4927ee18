"""Rate against the length of the context."""

from pathlib import Path

from .runs import ALL, BUDGETS, DEEPSEEK, LENGTHS, PHASES, QWEN, Results, leading


def plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "winnow"})
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for axes, phase in zip(figure.subplots(1, 2), PHASES, strict=True):
        for model, colour in [(QWEN, "C0"), (DEEPSEEK, "C1")]:
            for vram, stroke in [(ALL, "o-"), (BUDGETS[0], "s--")]:
                for card, lines in leading(results, model, vram):
                    label = f"{model}{'' if vram == ALL else f' in {vram}'}, {card}"
                    rates = [line[f"{phase}_tok_s"] for line in lines]
                    axes.plot([line["prompt"] for line in lines], rates, stroke, color=colour, label=label)
        axes.set_xscale("log", base=2)
        axes.set_xticks(LENGTHS, [f"{length // 1024}K" for length in LENGTHS])
        axes.set(title=phase.capitalize(), xlabel="tokens of context", ylabel="tokens a second", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Synthetic weights", fontsize="medium")
    figure.savefig(path, metadata={"Date": None})
