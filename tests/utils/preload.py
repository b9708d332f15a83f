"""The modules that the fork server of `processes.get_forkserver_context` preloads."""

import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import grpojob.driver.job
import grpojob.entrypoints.commands
import grpojob.trainer.worker  # noqa: F401
import tests.utils.tiny_models  # noqa: F401
