"""Integration over a product grid."""
