"""Users' pictures: finding them and reading them."""

from prefer_fast.images.decode import IMAGE_SUFFIXES, load_image
from prefer_fast.images.find import find_images
from prefer_fast.images.streams import Images, stream_images

__all__ = ["IMAGE_SUFFIXES", "Images", "find_images", "load_image", "stream_images"]
