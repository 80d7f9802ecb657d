"""`lockstep generate --output`, against transformers' ImageGPT and snac. All weights are random."""

import io
import json
import sys
import wave

import numpy as np
import pytest
import safetensors.torch
import snac
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

from lockstep import LLM, LockstepError, ModelError, SamplingParams
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.cli import app
from lockstep.media.speech import Speaker, frames_of
from support import oracle, tiny
from support.bits import bits

HEIGHT, WIDTH, START = 6, 8, 512
# That of hubertsiuzdak/snac_24khz, but for the two widths.
CODEC = {
    "sampling_rate": 24000,
    "encoder_dim": 1,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 32,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": 4096,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": True,
    "depthwise": True,
}
CUSTOM_TOKEN_0, END_OF_SPEECH = 128256, 128258


def generate(*arguments, stdin=None):
    arguments = ["generate", *map(str, arguments)]
    result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def imagegpt(tmp_path_factory):
    """It has no tokenizer, as the published ones have none."""
    sizes = {"vocab_size": START + 1, "n_positions": HEIGHT * WIDTH}
    folder = tiny.save("imagegpt", tmp_path_factory.mktemp("imagegpt"), sizes)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    clusters = np.random.RandomState(0).uniform(-1, 1, (START, 3)).tolist()
    size = {"height": HEIGHT, "width": WIDTH}
    transformers.ImageGPTImageProcessorPil(clusters=clusters, size=size).save_pretrained(folder)
    return folder


def pixel_ids(model, path):
    processor = transformers.ImageGPTImageProcessorPil.from_pretrained(model)
    with Image.open(path) as picture:
        assert (picture.format, picture.size) == ("PNG", (WIDTH, HEIGHT))
        return processor(picture, return_tensors="np")["input_ids"][0].tolist()


def test_a_picture_is_the_one_that_transformers_paints(imagegpt, tmp_path):
    path = tmp_path / "é picture.PNG"
    result = generate(imagegpt, "--output", path, "--temperature", 0, "--kv-dtype", "f32")
    assert result.stdout == ""
    theirs, ids = oracle.load(imagegpt), [START]
    for _ in range(HEIGHT * WIDTH):
        ids.append(oracle.logprobs(theirs, ids)[-1].argmax().item())
    clusters = transformers.ImageGPTImageProcessorPil.from_pretrained(imagegpt).clusters
    with Image.open(path) as picture:
        expected = np.rint(127.5 * (clusters[ids[1:]] + 1)).reshape(HEIGHT, WIDTH, 3)
        assert (np.asarray(picture) == expected).all()


def test_the_image_processor_reads_the_ids_back_and_given_pixels_stay(imagegpt, tmp_path):
    path, flags = tmp_path / "a.png", ["--seed", 5, "--json", "--logit-bias", f"{tiny.EOS}=6"]
    ids = json.loads(generate(imagegpt, "--output", path, *flags).stdout)["token_ids"]
    assert tiny.EOS in ids[:-1]  # the config calls this colour the end of a text
    assert pixel_ids(imagegpt, path) == ids
    top = json.dumps([START, *ids[:20]])
    generate(imagegpt, "-", "--ids", "--output", path, "--seed", 6, stdin=top + "\r\n")
    completed = pixel_ids(imagegpt, path)
    assert (completed[:20] == ids[:20], completed[20:] == ids[20:]) == (True, False)


def test_piped_ids_follow_those_of_the_prompt(imagegpt):
    result = generate(imagegpt, f"[{START}, 3]", "--ids", "--json", stdin="[4, 5]\n")
    assert json.loads(result.stdout)["prompt_token_ids"] == [START, 3, 4, 5]


def test_a_whole_picture_is_scored_and_the_start_token_is_never_drawn(imagegpt):
    params = SamplingParams(seed=1, logit_bias={START: 100}, logprobs=START + 1)
    with LLM(imagegpt, speculate="ngram", prefix_cache=False) as llm:
        (answer,) = llm.generate([START], params)
        whole, twice = llm.score([[START, *answer.token_ids], [START, START]])
        (again,) = llm.generate([START, 7, START, 7], params)  # the drafter guesses START
    assert len(answer.token_ids) == HEIGHT * WIDTH
    assert START not in answer.token_ids + again.token_ids
    assert bits(whole.logprobs[1:]) == bits(answer.logprobs)
    assert twice.logprobs[1] == -np.inf


def test_an_older_image_processor_has_one_size(imagegpt, tmp_path):
    folder = tiny.copy(imagegpt, tmp_path / "model")
    tiny.edit_json(folder / "preprocessor_config.json", size=5)
    generate(folder, "--output", tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.size == (5, 5)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["a cat"], {}, "takes no text"),
        (["--ids", "1 2"], {}, "prompt is the id 512"),
        (["--ids", "512 512"], {}, "prompt is the id 512"),
        (["--ids", "512" + " 0" * 48], {}, "fewer than 48 pixels"),
        (["--ids", "512 513"], {}, "must be .* 512"),
        (["--ids", "512 x"], {}, "'x' is not one"),
        (["--ids", "[[512, 1], [512, 2]]"], {}, r"'\[512' is not one"),
        (["--ids", "[]"], {}, "at least one token id"),
        (["--max-tokens", 5], {}, "leave out limits"),
        (["--max-context", 48], {}, "8x6 pixels .* context of 48"),
        (["--n", 2, "--json"], {}, "one answer"),
        (["--chat"], {}, "cannot go with"),
        (["--codec", "x"], {}, "needs --output FILE.wav"),
        ([], {"clusters": None}, "lacks clusters"),
        ([], {"clusters": [[0, 0, 0]]}, "512 colours"),
        ([], {"clusters": [[0, 0, 255]] * 512}, "from -1 to 1"),
        ([], {"size": {"height": 6}}, "lacks width"),
    ],
)
def test_a_refused_picture_leaves_the_file_alone(imagegpt, tmp_path, arguments, settings, message):
    folder, path = tiny.copy(imagegpt, tmp_path / "model"), tmp_path / "a.png"
    tiny.edit_json(folder / "preprocessor_config.json", **settings)
    path.write_text("old")
    with pytest.raises(LockstepError, match=message):
        generate(folder, "--output", path, *arguments)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.jpg", "must end in .png or .wav"),
        ("absent/a.png", "there is no folder"),
        ("a.png", "needs an ImageGPT model"),
        ("a.wav", "needs a model with Orpheus's layout"),
    ],
)
def test_the_file_must_suit_the_model(tiny_model, tmp_path, name, message):
    with pytest.raises(LockstepError, match=message):
        generate(tiny_model("llama"), "Hi", "--output", tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_whole_or_not_at_all(imagegpt, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    link, target = tmp_path / "link.png", tmp_path / "a.png"
    target.write_bytes(b"earlier")
    target.chmod(0o600)
    link.symlink_to(target)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fail)
        with pytest.raises(LockstepError, match=r"cannot write .*No space left"):
            generate(imagegpt, "--output", link)
    assert (target.read_bytes(), {*tmp_path.iterdir()}) == (b"earlier", {link, target})
    generate(imagegpt, "--output", link)
    assert (target.read_bytes()[1:4], target.stat().st_mode & 0o777) == (b"PNG", 0o600)


def test_tokens_that_print_nothing_are_counted(imagegpt):
    result = generate(imagegpt, "--ids", START, "--max-tokens", 9)
    assert (result.stdout, "9 vision tokens have no text" in result.stderr) == ("\n", True)
    assert CliRunner().invoke(app, ["generate", str(imagegpt)]).exit_code == 2


@pytest.fixture(scope="module")
def orpheus(tmp_path_factory):
    """Llama 3's number of ids, and Orpheus's own after them."""
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "tie_word_embeddings": True}
    folder = tiny.save("llama", tmp_path_factory.mktemp("orpheus"), sizes | {"vocab_size": 156940})
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += map("w{}".format, range(len(pieces), CUSTOM_TOKEN_0))
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([f"<custom_token_{number}>" for number in range(28683)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    return folder


def save_codec(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CODEC | changes))
    with torch.random.fork_rng():
        torch.manual_seed(1)
        weights = snac.SNAC(**CODEC | changes).state_dict()
    # The published file has the names of torch's older weight_norm.
    for new, old in [("original0", "weight_g"), ("original1", "weight_v")]:
        weights = {k.replace(f"parametrizations.weight.{new}", old): v for k, v in weights.items()}
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


def speaker(folder):
    return Speaker(open_model(folder, None, DiskCache()))


def spoken(codes):
    return [CUSTOM_TOKEN_0 + 10 + 4096 * (i % 7) + code for i, code in enumerate(codes)]


def samples_of(data):
    with wave.open(io.BytesIO(data)) as file:
        assert file.getparams()[:3] == (1, 2, 24000)
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


@torch.no_grad()
def decoded_by_snac(folder, codes):
    """All at once, with the levels that Orpheus's own decoder fills."""
    levels = [[], [], []]
    for index, code in enumerate(codes):
        levels[(0, 1, 2, 2, 1, 2, 2)[index % 7]].append(code)
    codec = snac.SNAC.from_pretrained(str(folder))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return codec.decode([torch.tensor([level]) for level in levels]).ravel().numpy() * 32767


# Without noise, windows must not show. With it, one window draws what snac draws.
@pytest.mark.parametrize(("noise", "num_frames"), [(False, 70), (True, 9), (True, 1)])
def test_speech_is_what_snac_decodes(tmp_path, noise, num_frames):
    folder = save_codec(tmp_path / "codec", noise=noise)
    codes = [0, 4095, *np.random.RandomState(0).randint(0, 4096, 7 * num_frames - 2).tolist()]
    ours, theirs = samples_of(speaker(folder).wav(spoken(codes))), decoded_by_snac(folder, codes)
    assert len(ours) == 2048 * num_frames
    assert np.abs(ours - theirs).max() < 0.6  # half a step of 16 bits, and fp32's order of sums
    assert np.abs(ours - decoded_by_snac(folder, codes[::-1])).max() > 10


def test_equal_tokens_give_equal_audio_from_either_kind_of_file(tmp_path):
    folder, ids = save_codec(tmp_path / "codec"), spoken(range(70))
    opened = speaker(folder)
    state, first = torch.get_rng_state(), opened.wav(ids)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert opened.wav(ids) == first
    weights = folder / "pytorch_model.bin"
    safetensors.torch.save_file(torch.load(weights), folder / "model.safetensors")
    weights.write_bytes(b"not read, beside safetensors")
    assert speaker(folder).wav(ids) == first


def test_only_codes_in_their_places_make_frames(caplog):
    ids = spoken(range(17))
    mixed = [5, *ids[:3], ids[6], ids[0], CUSTOM_TOKEN_0 + 9, *ids[3:], END_OF_SPEECH, 156938]
    assert frames_of(mixed).tolist() == [[*range(7)], [*range(7, 14)]]
    assert "2 audio tokens were out of place" in caplog.text


def test_a_codec_that_is_not_just_the_right_tensors_is_refused(tmp_path):
    with pytest.raises(ModelError, match="not Orpheus's codec"):
        speaker(save_codec(tmp_path / "music", vq_strides=[8, 4, 2, 1]))
    folder = save_codec(tmp_path / "codec")
    torch.save({"saved": tmp_path}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        speaker(folder)
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="cannot load the codec") as refusal:
        speaker(folder)
    assert len(str(refusal.value)) < 500


def test_text_becomes_speech(orpheus, tmp_path):
    codec, path = save_codec(tmp_path / "codec"), tmp_path / "a.wav"
    flags = [orpheus, "tara: Hi", "--output", path, "--codec", codec, "--json", "--seed", 1]
    answer = json.loads(generate(*flags, "--max-tokens", 500).stdout)
    text_ids = Tokenizer.from_file(str(orpheus / "tokenizer.json")).encode("tara: Hi").ids
    assert answer["prompt_token_ids"] == [128259, *text_ids, 128009, 128260, 128261, 128257]
    assert "custom_token" not in answer["text"]
    audio = path.read_bytes()
    assert audio == speaker(codec).wav(answer["token_ids"])
    with pytest.raises(LockstepError, match="no whole frame"):  # since it ends at once
        generate(*flags, "--max-tokens", 500, "--logit-bias", f"{END_OF_SPEECH}=15")
    assert path.read_bytes() == audio


def test_a_missing_extra_is_named_before_any_model_loads(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "snac", None)
    with pytest.raises(LockstepError, match=r"\[speech\] extra"):
        generate(tmp_path / "no model", "Hi", "--output", tmp_path / "a.wav")
