"""Everything that users hand in: images, tables and labelled data sets."""
