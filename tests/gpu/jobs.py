"""Kinds of work in PyTorch. Each function sets one up, and returns its step."""

import ctypes

import torch
from torch import nn


def _random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def _training(model, *inputs):
    model = model.to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(*inputs).float().square().mean().backward()
        optimizer.step()

    return step


def matrix_products():
    matrix = _random(8192, 8192)
    return lambda: [matrix @ matrix for _ in range(4)][-1]


def small_kernels():
    number = _random(1)
    return lambda: [number.neg_() for _ in range(1000)]


def vector_sums():
    """Kernels of very many blocks, which are what the library's throttle counts."""
    vector = _random(2**28)
    return lambda: [vector.add_(1) for _ in range(10)]


def convolutions():
    """Trains through cuDNN."""
    torch.backends.cudnn.benchmark = True
    layers = [nn.Conv2d(3, 64, 7, stride=4)]
    for _ in range(16):
        layers += [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    return _training(nn.Sequential(*layers), _random(64, 3, 224, 224))


def transformer():
    tokens = _random(16, 512, 512)
    return _training(nn.Transformer(batch_first=True), tokens, tokens)


def linear_algebra():
    """Loads cuSOLVER, cuFFT and cuSPARSE."""
    matrix = _random(512, 512, dtype=torch.float32)
    return lambda: (torch.linalg.svd(matrix), torch.fft.fft2(matrix), matrix.to_sparse() @ matrix)


def cuda_graph():
    step, graph = vector_sums(), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def many_cuda_graphs():
    """Fifty of a thousand kernels each, like a server that keeps one for each size of batch."""
    step, graphs = small_kernels(), [torch.cuda.CUDAGraph() for _ in range(50)]
    for graph in graphs:
        with torch.cuda.graph(graph):
            step()
    return lambda: [graph.replay() for graph in graphs]


def all_reduce():
    """Loads NCCL."""
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    numbers = _random(1024)
    return lambda: torch.distributed.all_reduce(numbers)


def illegal_address():
    """An application's fault: a kernel reads memory that has been freed."""
    cuda, numbers = ctypes.CDLL("libcuda.so.1"), _random(2**25)
    assert cuda.cuMemFree_v2(ctypes.c_uint64(numbers.data_ptr())) == 0
    return numbers.sum
