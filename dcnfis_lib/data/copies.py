"""Near copies: one picture, resized or compressed again. Finding them takes n log n time."""

import numpy as np
import pandas as pd
from PIL import Image

SIDE = 12
LENGTH = SIDE * SIDE + 3  # of a sketch
NEIGHBOURS, SEARCHED = 4, 4  # candidates for each image, by the lowest SEARCHED x SEARCHED frequencies of its sketch
# Copies differ by less than a share of their contrast, and of the usual difference between their class's images.
# The second keeps apart the images of a fixed camera, which are all alike.
OF_CONTRAST, OF_CLASS, COLOUR = 0.06, 0.25, 6
MARK, BLOCK = 16, 65_536


def sketch(pixels: np.ndarray) -> np.ndarray:
    """An image [height, width, channels] as SIDE x SIDE levels of grey and a mean colour, at its own scale."""
    if pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        image = Image.fromarray(pixels)
    else:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels.mean(axis=2))
    image = image if pixels.dtype == np.uint8 else image.convert("F")
    small = np.atleast_3d(np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=8), "f4"))
    colour = np.broadcast_to(small, (SIDE, SIDE, 3))
    return np.concatenate([(colour @ [0.299, 0.587, 0.114]).ravel(), colour.mean(axis=(0, 1))])


def limits(sketches: np.ndarray, labels: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """For each sketch in 0-255, the distance within which another is its copy."""
    contrast = np.concatenate([sketches[block, :-3].std(axis=1) for block in _blocks(len(sketches))])
    limit = OF_CONTRAST * contrast + 1  # rounding alone costs about a level
    for members in pd.Series(labels).groupby(labels).indices.values():
        some = sketches[members[np.unique(hashes[members], return_index=True)[1][:32]], :-3].astype("f4")
        if len(some) > 2:
            usual = np.quantile(_distance(some[:, None], some[None])[np.triu_indices(len(some), 1)], 0.75)
            limit[members] = np.minimum(limit[members], OF_CLASS * usual)
    return limit


def pairs(sketches: np.ndarray, labels: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Rows [pairs, 2] of near copies. Of identical images, only one takes part."""
    from scipy.fft import dctn
    from scipy.spatial import KDTree

    rows = np.unique(hashes, return_index=True)[1]  # in an order that the content alone decides
    blocks, limit = _blocks(len(rows)), limits(sketches, labels, hashes)[rows]
    greys = (sketches[rows[block], :-3].reshape(-1, SIDE, SIDE).astype("f4") for block in blocks)
    spectra = [dctn(grey, axes=(1, 2), norm="ortho")[:, :SEARCHED, :SEARCHED] / SIDE for grey in greys]
    coarse = np.concatenate(spectra).reshape(len(rows), -1)
    # The transform is orthogonal, so a distance between low frequencies never exceeds that between sketches.
    near = KDTree(coarse).query(coarse, NEIGHBOURS + 1, eps=2, distance_upper_bound=3 * limit.max() + 1e-9)[1]
    found = [np.empty((0, 2), int)]
    for block in blocks:
        for column in near[block].T:
            kept = (column < len(rows)) & (column != block)
            one, other = block[kept], column[kept]
            a, b = (sketches[rows[side]].astype("f4") for side in (one, other))
            alike = _distance(a[:, :-3], b[:, :-3]) < np.minimum(limit[one], limit[other])
            alike &= abs(a[:, -3:] - b[:, -3:]).max(axis=1) < COLOUR
            found.append(np.stack([rows[one[alike]], rows[other[alike]]], axis=1))
    return np.concatenate(found)


def marks(sketches: np.ndarray, labels: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """What a model keeps to know a copy by: MARK fixed sums of each sketch, too few to draw it from, and its limit."""
    signs = np.random.RandomState(0).choice([-1, 1], (SIDE * SIDE, MARK))  # this generator's stream never changes
    sums = [sketches[block, :-3] @ (signs / SIDE / MARK**0.5) for block in _blocks(len(sketches))]
    return np.column_stack([np.concatenate(sums), limits(sketches, labels, hashes)]).astype("f2")


def matches(known: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Which of the `new` marks are of copies of `known` images. The sums keep distances, roughly."""
    from scipy.spatial import KDTree

    bound = 3 * float(known[:, -1].max()) + 1e-9
    distance, nearest = KDTree(known[:, :-1]).query(new[:, :-1], eps=2, distance_upper_bound=bound)
    return distance < np.append(known[:, -1], 0)[nearest]


def components(count: int, links: np.ndarray, *shared: np.ndarray) -> np.ndarray:
    """A number for each row, the same for rows that are linked in pairs or share a value of any array."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    for values in shared:
        _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
        links = np.concatenate([links, np.stack([np.arange(count), first[inverse]], axis=1)])
    return connected_components(coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count)), False)[1]


def _blocks(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // BLOCK))


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(a - b).mean(axis=-1))
