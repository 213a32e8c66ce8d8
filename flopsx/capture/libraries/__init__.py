"""What flopsx knows of the kernel libraries beyond their cost rules. It imports none of them."""
