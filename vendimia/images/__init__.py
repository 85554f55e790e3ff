"""From a file to pixels: the one decoder, preprocessing, filters and fingerprints."""
