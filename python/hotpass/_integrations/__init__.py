"""Everything that names a library other than torch."""
