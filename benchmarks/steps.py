"""The time of a training step, beside the fastest float32 peer's."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import tipe
from benchmarks.nets import LARGE, NETS, sizes_of, tipe_trainer
from benchmarks.race import Runner, race
from benchmarks.report import heading, row

PEERS = ("torch", "torch.compile", "jax")
AVX2 = {
    "TIPE_ISA": "avx2",
    "TIPE_FORMATS": "int16",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def fma_peak() -> float:
    """GFLOP/s of all the cores."""
    width = {"avx512": 64, "avx2": 32, "baseline": 16}[tipe.instruction_set()]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", f"-DBYTES={width}"]
        subprocess.run(["cc", *flags, Path(__file__).with_name("peak.c"), "-o", f"{folder}/peak"], check=True)
        return tipe.get_num_threads() * max(float(subprocess.check_output(f"{folder}/peak")) for _ in range(3))


def step_flops(net: str) -> int:
    """Of the textbook algorithm, so Winograd's can pass 100% of the peak."""
    stepper = tipe_trainer(net).session.stepper
    return sizes_of(net)[1] * sum(stepper.engine.draft(stepper.job, 1).flops.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=[*NETS, *LARGE], help=", ".join([*NETS, *LARGE]))
    parser.add_argument(
        "--peers", nargs="+", default=PEERS, choices=[*PEERS, "tipe-mixed", "torch-bf16"], help="16 bits are only shown"
    )
    parser.add_argument("--avx2", action="store_true", help="race tuned torch alone, with both held to AVX2")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    args = parser.parse_args()
    peers = PEERS[:1] if args.avx2 else [name for name in args.peers if name in PEERS]
    extras = [name for name in args.peers if name not in PEERS]
    if peers == ["jax"] and not set(args.nets) <= set(NETS):
        parser.error(f"jax runs only {', '.join(NETS)}")
    os.environ.update(AVX2 if args.avx2 else {})
    peak = fma_peak()
    print(f"FMA peak {peak:.0f} GFLOP/s; median ms for a step")
    heading(
        ["net", "tipe", *peers, "gain", "share of peak", *extras],
        *dict.fromkeys(name.partition(".")[0] for name in peers),
    )
    for net in args.nets:
        # JAX runs only the small nets: a race with it on the large ones needs over 23 GB of memory.
        names = [name for name in ("tipe", *peers, *extras) if name != "jax" or net in NETS]
        runners = race([Runner(name, net, sizes_of(net)[1]) for name in names], args.rounds)
        ms = {runner.framework: runner.ms for runner in runners}
        fastest = min((name for name in peers if name in ms), key=ms.get)
        gain = f"{ms[fastest] / ms['tipe']:.2f}x"
        share = f"{step_flops(net) / ms['tipe'] / 1e6 / peak:.0%}"
        row(net, ms["tipe"], *(ms.get(name, "not run") for name in peers), gain, share, *map(ms.get, extras))


if __name__ == "__main__":
    main()
