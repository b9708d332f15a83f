"""Serves a loader's methods on a Unix socket, in a new process for each connection. It runs in either environment."""

import gc
import hashlib
import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Listener

import torch


def serve_loader(loader_class):
    torch.use_deterministic_algorithms(True)  # fills uninitialized memory, so that unused regions compare equal
    gc.freeze()  # a collection in a forked process would copy every imported object
    with Listener(sys.argv[1]) as listener:
        while True:
            with listener.accept() as connection:
                if os.fork() == 0:
                    with suppress(EOFError):
                        _serve_calls(loader_class(), connection)
                    os._exit(0)


def _serve_calls(loader, connection):
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(loader, method)(*arguments), None))
        except Exception as error:
            connection.send((None, f"{error}\n{traceback.format_exc()}"))


def hash_model_tensors(model):
    """Return a hash of each parameter and buffer, and of each tensor attribute that loading derives from them."""
    hashes = {}
    for module_name, module in model.named_modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor) and not value.is_meta:
                content = value.detach().contiguous().flatten().view(torch.uint8).numpy()
                hashes[f"{module_name}.{name}"] = hashlib.sha256(content).hexdigest()
    return hashes
