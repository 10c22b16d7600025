"""Trains the primers in `locas/study/direct/primers.safetensors`.

Run it after a change to the calibration's text, settings or version. Each run gives other primers,
so measure recall again, and expect that new memories won't merge with older ones.
"""

import argparse

import safetensors.torch

import locas
from locas.study.config import DirectConfig
from locas.study.direct.calibration import PRIMERS, calibrate, calibration_key

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    config, primers = DirectConfig(), {}
    for name in MODELS:
        backbone = locas.load(name)._backbone
        calibration = calibrate(backbone, config, lambda _: None)
        print(f"{name}: recited {calibration.recited:.0%}, drift {calibration.drift:.3f}")
        primers[calibration_key(backbone, config)] = calibration.circuit.primer.cpu()
    safetensors.torch.save_file(primers, PRIMERS)


if __name__ == "__main__":
    main()
