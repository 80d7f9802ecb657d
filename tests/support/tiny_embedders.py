"""Small models for embeddings and reranking, as sentence-transformers saves them."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support import tiny

CONTEXT = 300  # past attention's first split
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_SIZES = {"hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 100}
# Each has its model, its pooling, and the modules after that.
EMBEDDERS = {
    "bert": ("bert", "mean", [modules.Normalize]),
    "roberta": ("roberta", "cls", [lambda: modules.Dense(72, 20), modules.Normalize]),
    "xlm-roberta": ("xlm-roberta", "max", []),
    "qwen3": ("qwen3", "lasttoken", [modules.Normalize]),
    "windowed": ("qwen2-windowed", "mean", []),
}
RERANKERS = {"bert-reranker": "bert", "xlm-reranker": "xlm-roberta"}


def save(name, folder):
    torch.manual_seed(0)
    if name in RERANKERS:
        _save_encoder(RERANKERS[name], transformers.AutoModelForSequenceClassification, folder)
        return folder
    kind, mode, rest = EMBEDDERS[name]
    base = folder / "base"
    if kind in tiny.VARIANTS:
        tiny.save(kind, base, {"dtype": "float32"})
        tiny.edit_json(base / "tokenizer_config.json", pad_token="<|eos|>", chat_template=None)
    else:
        _save_encoder(kind, transformers.AutoModel, base)
    body = modules.Transformer(str(base), max_seq_length=CONTEXT)
    stages = [body, modules.Pooling(body.get_embedding_dimension(), mode), *(x() for x in rest)]
    whole = SentenceTransformer(modules=stages, prompts={"query": "Find the text on: "})
    whole.save(str(folder), create_model_card=False)
    return folder


def oracle(folder):
    is_reranker = not (folder / "modules.json").exists()
    return (CrossEncoder if is_reranker else SentenceTransformer)(str(folder))


def _save_encoder(kind, loader, folder):
    config = transformers.AutoConfig.for_model(
        kind,
        **_SIZES,
        num_hidden_layers=2,
        num_labels=1,
        vocab_size=400,
        pad_token_id=1,
        max_position_embeddings=CONTEXT + 2 * (kind != "bert"),
    )
    tiny.randomize(model := loader.from_config(config), config, torch.float32)
    model.save_pretrained(folder)

    words = sorted(set(tiny.PROSE.lower().split()))
    letters = [start + letter for letter in sorted(set(tiny.PROSE.lower())) for start in ("", "##")]
    pieces = list(dict.fromkeys([*_SPECIAL, *letters, *words]))[:400]
    tokenizer = Tokenizer(models.WordPiece({x: id for id, x in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    frame = processors.BertProcessing if kind == "bert" else processors.RobertaProcessing
    tokenizer.post_processor = frame(("[SEP]", 2), ("[CLS]", 0))
    names = dict(zip(["cls_token", "pad_token", "sep_token", "unk_token"], _SPECIAL, strict=True))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=CONTEXT, model_input_names=inputs, **names
    ).save_pretrained(folder)
