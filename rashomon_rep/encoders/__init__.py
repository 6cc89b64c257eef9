"""Encoders that turn images or texts into Views, with pretrained or user-supplied models.

Importing this package imports neither torch nor any model provider.
"""

from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.directories import list_images, load_image
from rashomon_rep.encoders.inputs import UnreadableInputError
from rashomon_rep.encoders.multi_view import MultiViewEncoder
from rashomon_rep.encoders.pretrained import PretrainedEncoder
from rashomon_rep.encoders.registry import get_encoder, list_encoders, register_encoder
from rashomon_rep.encoders.torch_encoder import TorchEncoder

__all__ = [
    "EncoderSpec",
    "MultiViewEncoder",
    "PretrainedEncoder",
    "TorchEncoder",
    "UnreadableInputError",
    "get_encoder",
    "list_encoders",
    "list_images",
    "load_image",
    "register_encoder",
]
