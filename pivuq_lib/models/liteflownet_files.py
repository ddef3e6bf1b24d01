"""Save and load a LiteFlowNet, with the tensor names of its PyTorch port."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from pivuq_lib.core.files import PathLike
from pivuq_lib.io.weights import read_weights, write_weights
from pivuq_lib.models.liteflownet import LiteFlowNet, LiteFlowNetConfig

_ENCODER_LEVELS = ("One", "Two", "Thr", "Fou", "Fiv", "Six")


def get_named_weights(network: LiteFlowNet) -> dict[str, Any]:
    """Collect the weights under the port's keys, without their "module" prefixes.

    Parameters
    ----------
    network : LiteFlowNet
        The network.

    Returns
    -------
    dict of str to keras.Variable
        The weights. The module index in a key is the level minus 2.
    """
    weights: dict[str, Any] = {}

    def add_layers(prefix: str, stack: list[Any], step: int = 2) -> None:
        # The port's layer indices count the activations.
        for n, layer in enumerate(stack):
            weights[f"{prefix}.{step * n}.weight"] = layer.kernel
            weights[f"{prefix}.{step * n}.bias"] = layer.bias

    for name, stack in zip(_ENCODER_LEVELS, network.encoder, strict=False):
        add_layers(f"Features.{name}", stack)
    for level, (matching, subpixel, regularization) in zip(
        network.config.levels, network.decoder, strict=True
    ):
        m, s, r = (f"{kind}.{level - 2}" for kind in ("Matching", "Subpixel", "Regularization"))
        for prefix, module in ((m, matching), (s, subpixel), (r, regularization)):
            add_layers(f"{prefix}.Feat", module.projection)
            add_layers(
                f"{prefix}.Main",
                module.trunk + (module.head if module is not regularization else []),
            )
        add_layers(f"{r}.Dist", regularization.head, step=1)
        weights |= {
            f"{m}.Upflow.weight": matching.flow_upsampling,
            f"{m}.Upcorr.weight": matching.cost_upsampling,
        }
        for axis, scale, offset in zip(
            "XY", regularization.scales, regularization.offsets, strict=True
        ):
            weights |= {f"{r}.Scale{axis}.weight": scale, f"{r}.Scale{axis}.bias": offset}
    return {key: weight for key, weight in weights.items() if weight is not None}


def restore_network(
    config: LiteFlowNetConfig, arrays: Mapping[str, np.ndarray], source: PathLike
) -> LiteFlowNet:
    """Build a network and assign its weights.

    Parameters
    ----------
    config : LiteFlowNetConfig
        The architecture.
    arrays : mapping of str to ndarray
        Weights under the keys of `get_named_weights`, in Keras's axis order.
    source : path-like
        Origin of `arrays`, for error messages.

    Returns
    -------
    LiteFlowNet
        The network.
    """
    network = LiteFlowNet(config)
    weights = get_named_weights(network)
    if mismatched_keys := sorted(weights.keys() ^ arrays.keys()):
        key = mismatched_keys[0]
        raise ValueError(f"{source} is not a LiteFlowNet: missing or unexpected tensor {key}")
    for key, weight in weights.items():
        if arrays[key].shape != tuple(weight.shape):
            raise ValueError(
                f"{key} in {source} must have shape {tuple(weight.shape)}; got {arrays[key].shape}"
            )
        weight.assign(arrays[key])
    return network


def save_network(network: LiteFlowNet, path: PathLike, record: dict[str, Any]) -> None:
    """Save a network for `analyze(method="liteflownet", weights=path)`.

    Parameters
    ----------
    network : LiteFlowNet
        The network.
    path : path-like
        Output .npz file.
    record : dict
        JSON-serializable provenance. `analyze` applies its "sigma_law", if present.
    """
    arrays = {key: ops.convert_to_numpy(value) for key, value in get_named_weights(network).items()}
    config = network.config._asdict()
    write_weights(path, arrays, record | {"network": "liteflownet", "layout": config})


def load_network(weights: PathLike = "calibrated") -> tuple[LiteFlowNet, dict[str, Any]]:
    """Load a shipped or a saved network.

    Parameters
    ----------
    weights : str or path-like
        "calibrated", "p1", "p2" or a file.

    Returns
    -------
    network : LiteFlowNet
        The network.
    record : dict
        Its provenance.
    """
    arrays, record = read_weights("liteflownet", weights)
    return restore_network(LiteFlowNetConfig(**record["layout"]), arrays, weights), record
