"""What the formats share whose masks are drawn: from shapes, run lengths or several files."""
