"""What a model's files give apart from its weights. A scripted model has only this."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from lockstep.base.errors import ModelError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.files import ModelFiles
from lockstep.loading.generation_config import find_eos_ids, read_sampling_defaults
from lockstep.loading.vision import Sight
from lockstep.media import layouts
from lockstep.media.modalities import Modalities
from lockstep.media.tokenizers import text_only
from lockstep.text.prompts.chat import ChatTemplate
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
    sight: Sight = field(default_factory=Sight, kw_only=True)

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
            image_token=self.sight.tiling.tokens[0] if self.sight.tiling else "",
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
    options: EngineOptions,
    tokenizer: Tokenizer,
    modalities: Modalities,
    vocab_size: int,
    context: int | None = None,
) -> TextSource:
    """From the files of transformers' layout."""
    config, generation = files.config("config.json"), files.config("generation_config.json")
    return TextSource(
        tokenizer,
        find_chat_template(files, tokenizer.settings, options.chat_template),
        find_tool_template(files, tokenizer.settings, options.chat_template),
        find_eos_ids([config, generation], tokenizer, vocab_size),
        read_sampling_defaults(generation if generation.values else config, options, context),
        modalities,
    )
