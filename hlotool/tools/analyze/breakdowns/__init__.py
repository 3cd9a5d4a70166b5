"""An estimate seen from several sides: by layer, source line and phase, on a roofline, and lane by lane."""
