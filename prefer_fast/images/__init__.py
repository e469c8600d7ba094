"""Users' pictures: finding them and reading them."""

from prefer_fast.images.decode import IMAGE_SUFFIXES, load_image
from prefer_fast.images.find import as_image_list, find_images

__all__ = ["IMAGE_SUFFIXES", "as_image_list", "find_images", "load_image"]
