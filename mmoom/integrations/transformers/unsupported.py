"""Set-ups of the Trainer that the guarded step can't protect."""

from __future__ import annotations

from typing import Any

from transformers.utils import is_sagemaker_mp_enabled

from mmoom.integrations.pytorch.callback import refuse

_OWN_ENGINES = dict(DEEPSPEED='DeepSpeed', MEGATRON_LM='Megatron-LM', XLA='XLA')
_PARALLELISM = dict(tp='tensor', cp='context', sp='sequence')


def refuse_unguardable(trainer: Any) -> None:
    accelerator = trainer.accelerator
    if engine := _OWN_ENGINES.get(accelerator.distributed_type.name):
        refuse(f'{engine}, which makes the update itself')
    if is_sagemaker_mp_enabled():
        refuse("SageMaker's model parallelism, which runs the passes itself")
    if trainer.is_fsdp_enabled and not getattr(accelerator, 'is_fsdp2', False):
        refuse('FSDP1. Use FSDP2')
    for prefix, kind in _PARALLELISM.items():
        if getattr(getattr(accelerator, 'parallelism_config', None), f'{prefix}_enabled', False):
            refuse(f'{kind} parallelism, where the ranks share a batch')
