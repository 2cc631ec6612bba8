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
BLOCK = 65_536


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


def pairs(sketches: np.ndarray, labels: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Rows [pairs, 2] of near copies, from sketches in 0-255. Of identical images, only one takes part."""
    from scipy.fft import dctn
    from scipy.spatial import KDTree

    rows = np.unique(hashes, return_index=True)[1]  # in an order that the content alone decides
    blocks = np.array_split(np.arange(len(rows)), -(-len(rows) // BLOCK))
    coarse, limit = np.empty((len(rows), SEARCHED**2)), np.empty(len(rows))
    for block in blocks:
        grey = sketches[rows[block], :-3].astype("f4")
        contrast = grey.std(axis=1) + 1 / OF_CONTRAST  # rounding alone costs about a level
        spectrum = dctn(grey.reshape(-1, SIDE, SIDE), axes=(1, 2), norm="ortho")[:, :SEARCHED, :SEARCHED] / SIDE
        coarse[block], limit[block] = spectrum.reshape(len(block), -1), OF_CONTRAST * contrast
    for members in pd.Series(labels[rows]).groupby(labels[rows]).indices.values():
        some = sketches[rows[members[:32]], :-3].astype("f4")
        if len(some) > 2:
            usual = np.quantile(_distance(some[:, None], some[None])[np.triu_indices(len(some), 1)], 0.75)
            limit[members] = np.minimum(limit[members], OF_CLASS * usual)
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


def components(count: int, links: np.ndarray, *shared: np.ndarray) -> np.ndarray:
    """A number for each row, the same for rows that are linked in pairs or share a value of any array."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    for values in shared:
        _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
        links = np.concatenate([links, np.stack([np.arange(count), first[inverse]], axis=1)])
    return connected_components(coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count)), False)[1]


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(a - b).mean(axis=-1))
