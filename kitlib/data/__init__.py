"""From the files of a competition to a table, a source of images and encoded labels."""
