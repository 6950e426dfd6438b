"""transformers' `Trainer`, which chooses its device before it has seen the model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.imports import when_imported
from torch_lazy.trace.storage.buffer import is_lazy

_STOCK_DEVICE = "_device_before_lazy"
_NO_BF16 = (
    "Your setup doesn't support bf16/gpu. Move the model to 'lazy', or pass use_cpu=True to train "
    "it on the CPU."
)


def install() -> None:
    when_imported("transformers.training_args", _put_off_bf16_check)
    when_imported("transformers.trainer", _follow_the_model)


def _put_off_bf16_check(module: Any) -> None:
    """Until there is a model: see `_place`."""
    module.is_torch_bf16_gpu_available = lambda: True


def _follow_the_model(module: Any) -> None:
    stock_init, stock_model_init = module.Trainer.__init__, module.Trainer.call_model_init

    @functools.wraps(stock_init)
    def init(self: Any, model: Any = None, args: Any = None, *rest: Any, **options: Any) -> None:
        if args is None and _lazy_device(model):
            args = module.TrainingArguments(output_dir="tmp_trainer")
        if args is not None and model is not None:
            _place(args, model)
        stock_init(self, model, args, *rest, **options)
        if self.args.device.type == "lazy":
            self.training_step = functools.partial(_filtering_loss, self, self.training_step)

    @functools.wraps(stock_model_init)
    def call_model_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock_model_init(self, *args, **kwargs)
        _place(self.args, model)
        return model

    module.Trainer.__init__, module.Trainer.call_model_init = init, call_model_init


def _lazy_device(model: Any) -> torch.device | None:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return next((each.device for each in parameters if is_lazy(each)), None)


def _place(args: Any, model: Any) -> None:
    """Have the arguments and Accelerate name a lazy model's device, and for another their own."""
    state, fields = sys.modules["accelerate.state"], vars(args)
    if not args.use_cpu and (device := _lazy_device(model)):
        fields.setdefault(_STOCK_DEVICE, (args.device, args.n_gpu))
        fields["_setup_devices"], fields["_n_gpu"] = device, 1
    elif _STOCK_DEVICE in fields:
        fields["_setup_devices"], fields["_n_gpu"] = fields.pop(_STOCK_DEVICE)
    for shared in (state.PartialState._shared_state, state.AcceleratorState._shared_state):
        if shared and "lazy" in (args.device.type, shared["device"].type):
            shared["device"] = args.device
    if (args.bf16 or args.bf16_full_eval) and not args.use_cpu and args.device.type != "lazy":
        utils = sys.modules["transformers.utils"]
        if not (utils.is_torch_bf16_gpu_available() or utils.is_torch_xla_available()):
            raise ValueError(_NO_BF16)


def _filtering_loss(trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The loop reads each loss, to log the mean so far for a bad one. This does so in the graph."""
    loss = step(*args, **kwargs)
    total = getattr(trainer, "_tr_loss", None)
    if total is None or not trainer.args.logging_nan_inf_filter:
        return loss
    trainer.args.logging_nan_inf_filter = _FalseOnce(trainer.args)
    steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
    return torch.where(loss.isfinite(), loss, total / steps)


class _FalseOnce:
    """Stands in for the option until the loop has asked, since evaluation obeys it too."""

    def __init__(self, args: Any) -> None:
        self._args = args

    def __bool__(self) -> bool:
        self._args.logging_nan_inf_filter = True
        return False
