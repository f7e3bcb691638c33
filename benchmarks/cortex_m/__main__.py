"""An int8 MNIST model on an emulated Cortex-M3, whose memory is cut down to 128 kB of flash and 32 kB of RAM.

Needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tipe
from benchmarks.report import MNIST, heading, row

HERE = Path(__file__).parent
GCC = "arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb -O2 -std=c99 -Wall -Wextra -Werror -nostartfiles --specs=nano.specs"
QEMU = "qemu-system-arm -machine mps2-an385 -display none -monitor none -serial none -semihosting -kernel digits.elf"
ALLOWED_LOSS = 0.002

with tempfile.TemporaryDirectory() as name:
    folder, data = Path(name), tipe.data.load(MNIST)
    model = tipe.train(data, model="lenet5", epochs=3, out=folder / "run", plots=False, progress=False).model
    done = tipe.export(model, folder / "digits.c", precision="int8", data=data)
    sources = [HERE / "main.c", "digits.c", "-I.", "-T", HERE / "memory.ld", "-lm", "-o", "digits.elf"]
    subprocess.run([*GCC.split(), *sources], cwd=folder, check=True)
    code, initialised, zeroed = map(
        int, subprocess.check_output(["arm-none-eabi-size", folder / "digits.elf"]).split()[6:9]
    )
    data.test.images.tofile(folder / "images")
    subprocess.run(QEMU.split(), cwd=folder, check=True)
    accuracy = (np.fromfile(folder / "answers", np.uint8) == data.test.labels).mean()
    heading(["flash, bytes", "RAM with the stack, bytes", "float accuracy", "int8 accuracy on the Cortex-M3"])
    row(f"{code + initialised:,}", f"{initialised + zeroed:,}", f"{done.before['accuracy']:.2%}", f"{accuracy:.2%}")
    if accuracy < done.before["accuracy"] - ALLOWED_LOSS:
        raise SystemExit("the int8 model has lost more than 0.2 points")
