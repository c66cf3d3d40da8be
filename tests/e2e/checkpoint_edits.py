"""Changes to a model directory. An Ellipsis removes its key or tensor."""

import checkpoints


def edit_json(path, **changes):
    merged = checkpoints.read_json(path) | changes
    checkpoints.write_json(path, {key: value for key, value in merged.items() if value is not ...})


def edit_tensors(directory, changes):
    tensors = checkpoints.read_weights(directory) | changes
    checkpoints.write_weights(
        directory, {name: values for name, values in tensors.items() if values is not ...}
    )


def read_stored_tensors(directory):
    """Each tensor's dtype and values, by name."""
    return {name: (dtype, values) for name, dtype, values in checkpoints.read_tensors(directory)}


def edit_stored_tensors(directory, changes):
    tensors = read_stored_tensors(directory) | changes
    checkpoints.write_tensors(directory, {name: value for name, value in tensors.items() if value is not ...})
