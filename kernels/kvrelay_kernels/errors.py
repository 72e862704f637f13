import re

_CUDA_ERROR = re.compile(r"(?:CUDA error:|Triton Error \[CUDA\]:|CUDA(?= out of memory)) (.*)")


class BackendUnavailableError(ValueError):
    """The backend that was asked for cannot run here."""


class WrongKernelError(Exception):
    def __init__(self, kernel: str, what: str) -> None:
        super().__init__(
            f"this GPU's {kernel} differs from the reference in {what}, so the worker stops: "
            "report it, with what `make gpu-check` says"
        )


def gpu_failure(error: BaseException) -> str | None:
    """One sentence for an error after which a worker cannot go on with its GPU.

    torch and Triton raise RuntimeErrors of many lines, which only their text tells apart.
    """
    if isinstance(error, WrongKernelError):
        return str(error)
    first_line = str(error).partition("\n")[0]
    if not (isinstance(error, RuntimeError) and (found := _CUDA_ERROR.match(first_line))):
        return None
    if "out of memory" in first_line:
        return (
            "the GPU is out of memory: lower --kv-tokens or --chunk-tokens, or see with nvidia-smi "
            "what else is using it"
        )
    return f"the GPU has failed ({found[1]}): see nvidia-smi, and the kernel's log for an Xid"
