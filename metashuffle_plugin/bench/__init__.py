"""`metashuffle bench`: the layer beside its peers. Importing this package loads nothing."""
