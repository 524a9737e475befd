"""The doctor's report in words."""

from typing import Any

from kitlib.base.machine import amount
from kitlib.base.report import duration

STAGES = {
    "read_per_second": "reading files",
    "decode_per_second": "decoding and shrinking",
    "loader_per_second": "the loader alone",
    "model_per_second": "the model alone",
}


def describe(report: dict[str, Any]) -> str:
    idle = " The accelerator is idle!" if report["accelerator_present"] else " No accelerator is switched on."
    lines = [f"The model runs on {report['device']}.{'' if report['accelerator_used'] else idle}", "Images a second:"]
    lines += [f"  {text:24}{report[key]:10,.0f}" for key, text in STAGES.items() if key in report]
    if cache := report.get("cache"):
        rates = ", ".join(f"{count}: {rate:,.0f}" for count, rate in report["workers"].items())
        lines += [
            f"The loader by workers: {rates}",
            f"The cache: {cache['storage']}, {amount(cache['bytes'])}, {duration(cache['seconds'])} still to build.",
        ]
    if output := report.get("output"):
        verdict = "" if output["fits"] else " That does not fit! Train fewer folds in one run, or a smaller model."
        lines.append(f"Weights and checkpoints: about {amount(output['bytes'])} of the output.{verdict}")
    lines += [
        f"The bottleneck is the {report['bottleneck']}.",
        f"Forecast: {duration(report['epoch_seconds'])} an epoch, {duration(report['total_seconds'])} in all, "
        f"{report['sessions']} session{'s' * (report['sessions'] > 1)}.",
    ]
    if report["remedies"]:
        lines.append("Each of these was measured to save time; some cost accuracy:")
        lines += [f"  {duration(remedy['saves_seconds']):>8}  {remedy['change']}" for remedy in report["remedies"]]
    else:
        lines.append("Nothing that was tried saves time.")
    if report.get("not_measured"):
        lines.append(f"Not measured, as time, memory or the recipe ruled it out: {', '.join(report['not_measured'])}.")
    return "\n".join(lines)
