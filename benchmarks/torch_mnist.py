"""`tipe train`'s recipe for lenet5, in tuned PyTorch. Prints the test accuracy."""

import gzip
import sys

import torch

from benchmarks import torch_nets


def read(folder: str, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def array(name: str, header: int) -> torch.Tensor:
        with gzip.open(f"{folder}/{part}-{name}-ubyte.gz") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=header)

    return array("images-idx3", 16).view(-1, 28, 28, 1).permute(0, 3, 1, 2), array("labels-idx1", 8).long()


def main(folder: str, epochs: int, batch: int, rate: float, seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    images, labels = read(folder, "train")
    model = torch_nets.build("lenet5").to(memory_format=torch.channels_last)
    for weight in list(model.parameters())[:-2:2]:
        torch.nn.init.kaiming_uniform_(weight)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(batch)]
    rising = len(batches) // 5
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / rising, 1 - (step - rising) / (len(batches) - rising))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows] / 255), labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
    images, labels = read(folder, "t10k")
    with torch.inference_mode():
        choices = torch.cat([model(chunk / 255).argmax(1) for chunk in images.split(256)])
    print((choices == labels).double().mean().item())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5]))
