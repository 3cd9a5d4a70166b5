"""The model FLOPs and the tokens that hlotool finds in compiled steps, against MaxText's own counts."""

import argparse
from pathlib import Path

from calibration.steps import read_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/")
    print("| step | executed | model | model, if MaxText left out the causal mask | tokens |")
    print("|---|--:|--:|--:|--:|")
    for step in read_steps(parser.parse_args().shared):
        result, counts = step.estimate(step.case["chip"]), step.case["model_tflops_per_device"]
        total = 1e12 * counts["total"]
        ratios = (
            result.matmul_flops / total,
            result.model_flops / total,
            result.model_flops / (total - 1e12 * counts["attention"] / 2),
            result.tokens / (step.case["global_batch"] * step.case["sequence_length"]),
        )
        print(f"| {step.name} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
