"""A GGUF file's settings for its architecture. One that nothing reads is refused."""

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config

# With these values they change nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
    "rope.scale_linear": (0,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
# Files that carry these hold rotated weights.
_ROTATION_PREFIX = "prism."


class Settings(Config):
    """Takes keys without the architecture before them, and notes which were read."""

    def __init__(self, metadata: Config, architecture: str) -> None:
        self.architecture, self._prefix = architecture, f"{architecture}."
        own = (self._prefix, _ROTATION_PREFIX)
        super().__init__(
            metadata.filename,
            {
                k.removeprefix(self._prefix): v
                for k, v in metadata.values.items()
                if k.startswith(own)
            },
        )
        self._unread = set(self.values)

    def skip(self, *keys: str) -> None:
        self._unread -= set(keys)

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            if self.values[key] not in _HARMLESS.get(key, ()):
                raise ModelError(
                    f"{self.filename} sets {key} to {shown(self.values[key])}, "
                    "which Lockstep does not support"
                )

    def _field(self, key: str, default: object) -> tuple[str, object]:
        self._unread.discard(key)
        if key not in self and default is None:
            raise ModelError(f"{self.filename} lacks {self._prefix}{key}")
        name, value = super()._field(key, default)
        return self._prefix + name, value
