"""Trains the demo network in several processes, with batch statistics over all of them.

Start it with `torchrun --nproc-per-node 2 examples/train_distributed.py`.
"""

import os

import torch
import torch.distributed as dist
from network import make_network
from torch.nn.parallel import DistributedDataParallel
from training import accuracy, load_data, parse_arguments, train

import torch_lrn_bn


def main() -> None:
    arguments = parse_arguments(__doc__)
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start this with torchrun: torchrun --nproc-per-node 2 {__file__}")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    training_set, held_out = load_data(arguments.data, arguments.device)
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(arguments.seed)
    model = torch_lrn_bn.convert_sync_batchnorm(make_network()).to(arguments.device)
    title = f"{ranks} processes"
    parallel_model = DistributedDataParallel(model)
    seconds = train(parallel_model, training_set, arguments.epochs, title, rank, ranks)

    if rank == 0:  # In eval the layers communicate nothing, so one rank can do this alone.
        correct = accuracy(model, held_out)
        print(f"{title}  held-out accuracy {correct:.2%}  training time {seconds:.2f} s")
    dist.barrier()  # A rank that exits while its last collective is being released may abort.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
