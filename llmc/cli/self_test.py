"""What `llmc verify --self-test` prints."""

from __future__ import annotations

from typing import Any

from llmc.cli.common import print_json, write_text
from llmc.runtime.bundle import Bundle
from llmc.runtime.self_test.replay import Outcome
from llmc.runtime.self_test.run import check_passed, self_test

_ROW = "{:<11}{:<8}{:<13}{:>9}{:>8}{:>10}{:>10}  {}\n"


def run_self_test(bundle: str, as_json: bool, placement: dict[str, Any]) -> None:
    """Runs the self-test, printing each row as its graph finishes, so that a driver crash can be located."""
    heading = [_ROW.format("stage", "layers", "shape", "error", "limit", "load ms", "step ms", "result")]

    def show(outcome: Outcome) -> None:
        if not as_json:
            write_text((heading.pop() if heading else "") + _row(outcome))

    result = self_test(Bundle.open(bundle), **placement, on_outcome=show)
    if as_json:
        print_json(result)
    else:
        speeds = ", ".join(f"{speed:,.1f} in {shape}" for shape, speed in result["tokens_per_second"].items())
        rows = {
            "Target": f"{result['target']}, on the {result['device']}: {result['engine']}",
            "Tokens/s": speeds or "not measured",
            "Self-test": "passed" if result["passed"] else "FAILED",
        }
        write_text("\n" + "".join(f"{label:<11}{value}\n" for label, value in rows.items()))
    check_passed(result)


def _row(outcome: Outcome) -> str:
    layers = "-".join(map(str, dict.fromkeys(outcome.layers[:1] + outcome.layers[-1:])))
    error = "" if outcome.error is None else f"{outcome.error:.3%}"
    times = ("" if time is None else f"{1000 * time:,.2f}" for time in (outcome.load_seconds, outcome.step_seconds))
    verdict = "FAILED" if outcome.problem else "ok"
    return _ROW.format(outcome.stage, layers, outcome.shape, error, f"{outcome.limit:.2%}", *times, verdict)
