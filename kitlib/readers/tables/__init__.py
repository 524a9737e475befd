"""Tables as people save them: bytes to text, slips of the hand, long tables and the sample submission."""
