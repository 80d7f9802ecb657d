"""What a model's files give apart from its weights. A scripted model has only this."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, Self

from lockstep.api.generation_config import find_eos_ids, read_sampling_defaults
from lockstep.checkpoint.files import ModelFiles
from lockstep.errors import ModelError
from lockstep.media import layouts
from lockstep.media.finding import identity_of_modalities
from lockstep.media.modalities import Modalities
from lockstep.media.tokenizers import text_only
from lockstep.options import EngineOptions
from lockstep.text.prompts.chat import ChatTemplate
from lockstep.text.prompts.harmony import is_harmony
from lockstep.text.prompts.template_files import find_chat_template, find_tool_template
from lockstep.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class TextSource:
    tokenizer: Tokenizer
    chat_template: str | None
    tool_template: str | None  # for requests with tools, if it has a second one
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    modalities: Modalities

    def fingerprint(self, options: EngineOptions, rest: dict[str, Any]) -> str:
        """`rest` is all that the bits depend on besides this, such as the weights."""
        tokenizer = self.tokenizer
        identity = {
            "tokenizer": [tokenizer.digest, tokenizer.settings.values, tokenizer.added_tokens],
            "chat_template": self.chat_template,
            **({"tool_template": self.tool_template} if self.tool_template else {}),
            "generation": [self.eos_token_ids, self.sampling_defaults],
            **identity_of_modalities(self.modalities),
            **rest,
        }
        if options.chat_template is not None and is_harmony(tokenizer):
            identity["harmony"] = "by the template"
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        return f"fp_{digest.hexdigest()[:32]}"

    def fitted_to_modalities(self) -> Self:
        return replace(
            self,
            tokenizer=text_only(self.tokenizer, self.modalities),
            eos_token_ids=layouts.end_ids(self.modalities, self.eos_token_ids),
        )

    def build_template(self, options: EngineOptions) -> ChatTemplate:
        """A given template is checked now. A model's own waits for a chat, as Jinja is slow."""
        template = ChatTemplate(
            self.chat_template,
            self.tokenizer,
            options.date,
            is_given=options.chat_template is not None,
            tool_source=self.tool_template,
        )
        if options.chat_template is not None:
            try:
                template.check()
            except ModelError as error:
                cause = f"{options.chat_template} is not a usable Jinja template: {error}"
                raise ModelError(cause) from None
        return template


def read_text_source(
    files: ModelFiles,
    template_path: str | None,
    tokenizer: Tokenizer,
    modalities: Modalities,
    vocab_size: int,
) -> TextSource:
    """From the files of transformers' layout."""
    config, generation = files.config("config.json"), files.config("generation_config.json")
    return TextSource(
        tokenizer,
        find_chat_template(files, tokenizer.settings, template_path),
        find_tool_template(files, tokenizer.settings, template_path),
        find_eos_ids([config, generation], tokenizer, vocab_size),
        read_sampling_defaults(generation if generation.values else config),
        modalities,
    )
