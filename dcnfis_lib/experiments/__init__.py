"""Support for the experiments of the papers: protocols, grids, statistics and notebook parameters."""
