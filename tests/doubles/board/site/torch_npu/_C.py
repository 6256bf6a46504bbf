"""The options behind `torch.npu.config`. As in the wheel, one that is unset or empty reads as None."""

_options = {}


def _npu_getOption(name):
    return _options.get(name, "").encode() or None


def _npu_setOption(options):
    _options.update(options)
