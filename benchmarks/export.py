"""Exports one benchmark model with its calibration and evaluation batches. Runs in an environment of its own."""

import argparse
import csv
import shutil
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers
from PIL import Image

BATCH_SIZE = 8
SENTENCE_LENGTH = 64
IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PUBLISHED_ENCODER, SENTENCE_ENCODER = "Xenova/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
LANGUAGE_MODEL, LANGUAGE_MODEL_BATCHES = "distilbert/distilgpt2", 8
DETECTOR, DETECTOR_SIDE, DETECTOR_BATCHES = "facebook/detr-resnet-50", 320, 8
SPEECH_MODEL, SPEECH_RATE, CLIP_SECONDS = "facebook/wav2vec2-base-960h", 16_000, 2

Batch = dict[str, np.ndarray]


class Positional(torch.nn.Module):
    """The exporter passes inputs by position, and wants plain tensors back."""

    def __init__(self, network: torch.nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.network, self.inputs, self.outputs = network, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.network(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def chunks(items: list, size: int = BATCH_SIZE) -> Iterator[list]:
    return (items[start : start + size] for start in range(0, len(items), size))


def read_image(path: Path, side: int) -> np.ndarray:
    """The largest square in the middle."""
    image = Image.open(path).convert("RGB")
    left, top = ((each - min(image.size)) / 2 for each in image.size)
    square = (left, top, image.width - left, image.height - top)
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, square), np.float32) / 255


def image_batches(folder: Path, side: int, colours: tuple, most: int | None = None) -> Iterator[Batch]:
    """With `most`, only so many batches, spread over the folder."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if most is not None:
        paths = paths[:: max(1, len(paths) // (most * BATCH_SIZE))][: most * BATCH_SIZE]
    mean, deviation = np.float32(colours)
    for part in chunks(paths):
        pixels = (np.stack([read_image(path, side) for path in part]) - mean) / deviation
        yield {"pixel_values": np.ascontiguousarray(np.moveaxis(pixels, -1, 1))}


def read_sentences(path: Path) -> list[str]:
    with path.with_suffix(".tsv").open(encoding="utf-8-sig", newline="") as file:
        return [row[0].strip() for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row][1:]


def sentence_batches(path: Path, model_id: str, inputs: tuple[str, ...]) -> Iterator[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    for part in chunks(read_sentences(path)):
        encoded = tokenizer(part, max_length=SENTENCE_LENGTH, padding="max_length", truncation=True)
        yield {name: np.array(encoded[name], np.int64) for name in inputs}


def running_text_batches(path: Path) -> Iterator[Batch]:
    """The sentences as one text, cut into rows that need no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokens = [token for sentence in read_sentences(path) for token in tokenizer(" " + sentence)["input_ids"]]
    rows = [row for row in chunks(tokens, SENTENCE_LENGTH) if len(row) == SENTENCE_LENGTH]
    for part in chunks(rows[: LANGUAGE_MODEL_BATCHES * BATCH_SIZE]):
        # Without a mask, transformers looks for packed sequences with an operator that the exporter lacks.
        yield {"input_ids": np.array(part, np.int64), "attention_mask": np.ones_like(part, np.int64)}


def speech_batches(folder: Path) -> Iterator[Batch]:
    """The recordings as one, cut into clips of equal length. Each is a batch."""
    recordings = []
    for path in sorted(folder.glob("*.wav")):
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (SPEECH_RATE, 2, 1):
                raise SystemExit(f"{path} is not 16-bit mono at 16 kHz.")
            recordings.append(np.frombuffer(file.readframes(file.getnframes()), "<i2"))
    sound, length = np.concatenate(recordings).astype(np.float32), CLIP_SECONDS * SPEECH_RATE
    for clip in sound[: len(sound) // length * length].reshape(-1, 1, length):
        yield {"input_values": (clip - clip.mean()) / clip.std()}


def write_data(data: Path, folder: Path, read: Callable[[Path], Iterator[Batch]]) -> None:
    for part in ("calib", "eval"):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for number, batch in enumerate(read(data / part)):
            np.savez(folder / part / f"batch_{number:04d}.npz", **batch)


def write_model(folder: Path, network: torch.nn.Module, outputs: dict[str, tuple[str, ...]]) -> None:
    """`outputs` has the dynamic axes of each."""
    example = dict(np.load(folder / "calib" / "batch_0000.npz"))
    axes = {name: ("batch", "sequence")[: 1 + (array.ndim == 2)] for name, array in example.items()}
    torch.onnx.export(
        Positional(network, list(example), list(outputs)).eval(),
        tuple(map(torch.from_numpy, example.values())),
        folder / "model.onnx",
        input_names=list(example),
        output_names=list(outputs),
        dynamic_axes={name: dict(enumerate(names)) for name, names in (axes | outputs).items()},
        opset_version=17,
        dynamo=False,
    )


def pretrained(kind: str, model_id: str, **options: object) -> torch.nn.Module:
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        model_id, attn_implementation="eager", **options
    )


def image_classifier(model_id: str, colours: tuple, data: Path, folder: Path) -> None:
    write_data(data, folder, partial(image_batches, side=224, colours=colours))
    write_model(folder, pretrained("ImageClassification", model_id), {"logits": ("batch",)})


def detector(data: Path, folder: Path) -> None:
    write_data(
        data, folder, partial(image_batches, side=DETECTOR_SIDE, colours=IMAGENET_COLOURS, most=DETECTOR_BATCHES)
    )
    write_model(folder, pretrained("ObjectDetection", DETECTOR), {"logits": ("batch",), "pred_boxes": ("batch",)})


def sentiment_classifier(data: Path, folder: Path) -> None:
    inputs = ("input_ids", "attention_mask")
    write_data(data, folder, partial(sentence_batches, model_id=SENTIMENT_MODEL, inputs=inputs))
    write_model(folder, pretrained("SequenceClassification", SENTIMENT_MODEL), {"logits": ("batch",)})


def sentence_encoder(data: Path, folder: Path) -> None:
    inputs = ("input_ids", "attention_mask")
    write_data(data, folder, partial(sentence_batches, model_id=SENTENCE_ENCODER, inputs=inputs))
    write_model(folder, pretrained("TextEncoding", SENTENCE_ENCODER), {"last_hidden_state": ("batch", "sequence")})


def published_encoder(data: Path, folder: Path) -> None:
    """The ONNX file as it is published."""
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    write_data(data, folder, partial(sentence_batches, model_id=PUBLISHED_ENCODER, inputs=inputs))
    shutil.copyfile(huggingface_hub.hf_hub_download(PUBLISHED_ENCODER, "onnx/model.onnx"), folder / "model.onnx")


def language_model(data: Path, folder: Path) -> None:
    write_data(data, folder, running_text_batches)
    write_model(folder, pretrained("CausalLM", LANGUAGE_MODEL, use_cache=False), {"logits": ("batch", "sequence")})


def speech_model(data: Path, folder: Path) -> None:
    write_data(data, folder, speech_batches)
    write_model(folder, pretrained("CTC", SPEECH_MODEL), {"logits": ("batch", "frames")})


EXPORTERS = {
    "resnet50": partial(image_classifier, "microsoft/resnet-50", IMAGENET_COLOURS),
    "vit_base": partial(image_classifier, "google/vit-base-patch16-224", ((0.5,) * 3,) * 2),
    "distilbert_sst2": sentiment_classifier,
    "minilm": published_encoder,
    "e5_small": sentence_encoder,
    "distilgpt2": language_model,
    "detr": detector,
    "wav2vec2": speech_model,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXPORTERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    EXPORTERS[arguments.name](arguments.data, arguments.folder)
