import json
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from calib_formats import DataOptions
from qdqtool import InputError
from qdqtool.graph.files.load import load_model
from qdqtool.workflows.data import open_data
from tests.support import language
from tests.support.graphs import Net, mlp, save

PROMPT = {"input_ids": np.array([[5, 9, 4, 7]])}
FEATURES = {"input_features": np.random.default_rng(0).standard_normal((1, language.MELS, language.FRAMES), np.float32)}


def batches(data, model, **options):
    return list(open_data(data, load_model(model), DataOptions(**options)))


def logits(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["logits"], feed)[0]


@pytest.fixture(scope="module")
def model():
    return language.language_model()


@pytest.fixture
def export(tmp_path):
    onnx.save(language.speech_encoder(), tmp_path / "encoder.onnx")
    onnx.save(language.merged_decoder(), tmp_path / "decoder.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 3, "forced_decoder_ids": [[1, 8]]}))
    return tmp_path


def test_steps_with_the_cache_equal_the_whole_text_without_it(model):
    first, *steps = batches([PROMPT], model, decode_steps=3)
    assert first["past_key_values.0.key"].shape == (1, 2, 0, 32)
    assert [step["past_key_values.0.value"].shape[2] for step in steps] == [4, 5, 6]
    text = np.hstack([feed["input_ids"] for feed in (first, *steps)])
    whole = first | {"input_ids": text, "attention_mask": np.ones_like(text), "position_ids": np.arange(7)[None]}
    expected = logits(model, whole)
    assert_array_equal(text[0, 4:], expected[0, 3:6].argmax(-1))
    assert_allclose(np.hstack([logits(model, feed) for feed in (first, *steps)]), expected, atol=1e-4)


@pytest.mark.parametrize("mask", [[1, 1, 0, 0], [0, 0, 1, 1]])
def test_a_padded_row_goes_on_as_it_would_alone(model, mask):
    short = np.zeros(4, int)
    short[np.array(mask, bool)] = 6, 11
    padded = {"input_ids": np.array([PROMPT["input_ids"][0], short]), "attention_mask": np.array([[1] * 4, mask])}
    together, alone = (batches([data], model)[-1] for data in (padded, {"input_ids": [[6, 11]]}))
    assert_allclose(logits(model, together)[1], logits(model, alone)[0], atol=1e-4)


def test_batches_that_hold_caches_are_fed_as_they_are(model, tmp_path, caplog):
    made = batches([PROMPT], model)
    for data in (save(tmp_path, model, made)[1], iter(made)):
        np.testing.assert_equal(batches(data, model, decode_steps=5), made)
    assert "do not apply: --decode-steps" in caplog.text
    with pytest.raises(ValueError, match='missing "position_ids"'):
        batches([{name: array for name, array in made[1].items() if name != "position_ids"}], model)


def test_caches_are_computed_again_and_never_spooled(model, tmp_path, monkeypatch):
    np.save(tmp_path / "ids.npy", PROMPT["input_ids"])
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    dataset = open_data(tmp_path / "ids.npy", load_model(model), None, replayable=True)
    np.testing.assert_equal(list(dataset), list(dataset))
    assert dataset.count == len(list(dataset)) == 3


def test_a_long_text_leaves_room_for_the_steps(model, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "long.txt").write_text("the cat " * 50)
    feeds = batches(tmp_path / "long.txt", model, processor=language.save_tokenizer(tmp_path, model_max_length=64))
    assert [feed["position_ids"].max() for feed in feeds] == [61, 62, 63]


def test_an_encoder_feeds_a_merged_decoder(export):
    decoder = onnx.load(export / "decoder.onnx")
    first, *steps = batches([FEATURES], export / "decoder.onnx", encoder=export / "encoder.onnx", decode_steps=3)
    (hidden,) = onnxruntime.InferenceSession(export / "encoder.onnx").run(None, FEATURES)
    assert_allclose(steps[-1]["encoder_hidden_states"], hidden, atol=1e-5)
    assert first["input_ids"].tolist() == [[3, 8]]
    assert [feed["use_cache_branch"].item() for feed in (first, *steps)] == [False, True, True, True]
    whole = first | {"input_ids": np.hstack([feed["input_ids"] for feed in (first, *steps)])}
    assert_allclose(logits(decoder, steps[-1])[0, 0], logits(decoder, whole)[0, -1], atol=1e-4)


def test_whisper_chooses_its_language_and_stops_at_its_end(export):
    def decode(**config):
        (export / "generation_config.json").write_text(json.dumps(config))
        return batches([FEATURES], export / "decoder.onnx", encoder=export / "encoder.onnx")

    whisper = {"is_multilingual": True, "task_to_id": {"transcribe": 20}, "no_timestamps_token_id": 21}
    first, *steps = decode(**whisper)
    chosen = logits(onnx.load(export / "decoder.onnx"), first)[0, 0].argmax()
    assert first["input_ids"].tolist() == [[3, chosen, 20, 21]]
    assert len(steps) == 8
    assert len(decode(**whisper, eos_token_id=steps[0]["input_ids"].item())) == 1


@pytest.mark.parametrize(("end", "texts"), [(4, [[3]]), (6, [[3], [3, 4, 5]]), (15, [[3], [3, 4, 5, 6, 7]])])
def test_a_decoder_without_a_cache_is_fed_its_text_however_early_that_ends(export, end, texts):
    net = Net()
    ids = net.input("batch", "length", name="input_ids", dtype=np.int64)
    heard = net.ReduceMean(net.input("batch", "frames", "width", name="encoder_hidden_states"))
    counting = net.Add(net.Gather(np.eye(16, k=1, dtype=np.float32), ids), heard, outputs=["logits"])
    onnx.save(net.model(counting), export / "decoder.onnx")
    (export / "config.json").write_text(json.dumps({"decoder_start_token_id": 3, "eos_token_id": end}))
    feeds = batches([FEATURES], export / "decoder.onnx", encoder=export / "encoder.onnx", decode_steps=4)
    assert [feed["input_ids"][0].tolist() for feed in feeds] == texts


def test_what_cannot_be_decoded_is_named(export, model, caplog):
    with pytest.raises(InputError, match="--encoder MODEL"):
        batches([PROMPT], export / "decoder.onnx")
    with pytest.raises(InputError, match="Give the decoder as MODEL"):
        batches([FEATURES], export / "encoder.onnx", encoder=export / "decoder.onnx")
    (export / "config.json").unlink()
    with pytest.raises(InputError, match="first token is not known"):
        batches([FEATURES], export / "decoder.onnx", encoder=export / "encoder.onnx")
    given = batches([FEATURES | {"decoder_input_ids": [[7]]}], export / "decoder.onnx", encoder=export / "encoder.onnx")
    assert given[0]["input_ids"].tolist() == [[7]]

    static = onnx.ModelProto.FromString(model.SerializeToString())
    static.graph.input[-1].type.tensor_type.shape.dim[2].dim_value = 16
    with pytest.raises(InputError, match="an empty one cannot be made"):
        batches([PROMPT], static)
    net, plain = mlp()
    assert len(batches(net.batches(2), plain, decode_steps=4)) == 2
    assert "the model has no cache" in caplog.text


@pytest.mark.parametrize(
    "command",
    [
        ["calibrate"],
        ["exclude", "--auto", "--min-sqnr", 10],
        ["autotune", "--backend", "ort-cpu", "--budget", 1],
    ],
    ids=lambda command: command[0],
)
def test_each_command_takes_prompts(cli, model, tmp_path, command):
    path, data = save(tmp_path, model, [PROMPT] * 2)
    result = cli(command[0], path, *command[1:], "-d", data, "--decode-steps", 1, "--json").json
    assert not any("do not apply" in warning for warning in result["warnings"])
    assert result.get("batches", 4) == 4


def test_speech_goes_from_wav_files_to_a_compared_decoder(cli, export):
    soundfile = pytest.importorskip("soundfile")
    (export / "clips").mkdir()
    for seed in range(2):
        soundfile.write(export / f"clips/{seed}.wav", np.random.default_rng(seed).uniform(-0.5, 0.5, 9000), 22050)
    data = ["-d", export / "clips", "--processor", language.save_feature_extractor(export)]
    data += ["--encoder", export / "encoder.onnx", "--decode-steps", 2]
    cli("quantize", export / "decoder.onnx", *data, "--effort", "fast")
    result = cli("compare", export / "decoder.onnx", export / "decoder.int8.onnx", *data, "--json").json
    assert result["batches"] == 6
    assert 15 < result["outputs"][0]["sqnr_db"] < 60
