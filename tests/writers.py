"""Writers for the formats that competitions ship. They share no code with the readers that they test."""

import gzip
import io
import struct
from pathlib import Path

import numpy as np
from PIL import Image


def encoded(pixels, format="PNG", **options):
    """An array or a Pillow image as the bytes of a file."""
    buffer = io.BytesIO()
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(buffer, format, **options)
    return buffer.getvalue()


def _crc_of_byte(crc):
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def plain_crc32c(data):
    """About 10 MB a second: keep test records small."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def with_checksum(data):
    crc = plain_crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(record):
    """One record as it lies in a TFRecord file."""
    return with_checksum(struct.pack("<Q", len(record))) + with_checksum(record)


def _varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def example(features):
    """A tf.train.Example. Values are bytes, str, int or float, or lists of one of those."""
    entries = b""
    for key, value in features.items():
        values = value if isinstance(value, list) else [value]
        if all(isinstance(item, bytes | str) for item in values):
            feature = _field(1, b"".join(_field(1, v.encode() if isinstance(v, str) else v) for v in values))
        elif isinstance(values[0], float | np.floating):
            feature = _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = _field(3, _field(1, b"".join(_varint(int(item)) for item in values)))
        entries += _field(1, _field(1, key.encode()) + _field(2, feature))
    return _field(1, entries)


def write_tfrecord(path, records, compress=False):
    """`records` are dicts such as {"image": jpeg_bytes, "image_name": "a", "target": 1}."""
    data = b"".join(framed(example(record)) for record in records)
    return _write(path, gzip.compress(data, 1, mtime=0) if compress else data)


def bson_document(fields):
    body = b""
    for key, value in fields.items():
        if isinstance(value, dict | list):
            kind = 3 if isinstance(value, dict) else 4
            data = bson_document(value if kind == 3 else {str(i): item for i, item in enumerate(value)})
        elif isinstance(value, bytes):
            kind, data = 5, struct.pack("<iB", len(value), 0) + value
        elif isinstance(value, str):
            kind, data = 2, struct.pack("<i", len(value.encode()) + 1) + value.encode() + b"\0"
        else:
            kind, data = (16, struct.pack("<i", value)) if abs(value) < 2**31 else (18, struct.pack("<q", value))
        body += bytes([kind]) + key.encode() + b"\0" + data
    return struct.pack("<i", len(body) + 5) + body + b"\0"


def write_bson(path, products):
    """`products` are dicts such as {"_id": 7, "category_id": 1000010653, "imgs": [{"picture": jpeg_bytes}]}."""
    return _write(path, b"".join(map(bson_document, products)))


def write_dicom(path, pixels, jpeg=False, syntax=None, **tags):
    """Grey or RGB pixels, with `tags` such as WindowWidth=400. With `jpeg`, RGB is stored as SIIM-ISIC stores it."""
    import pydicom

    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3.4"
    colours = "RGB" if pixels.ndim == 3 else "MONOCHROME2"
    file.set_pixel_data(pixels, colours, pixels.itemsize * 8, generate_instance_uid=False)
    if jpeg:
        file.PixelData = pydicom.encaps.encapsulate([encoded(pixels, "JPEG", quality=95, subsampling=1)])
        file["PixelData"].is_undefined_length = True
        file.PhotometricInterpretation, syntax = "YBR_FULL_422", pydicom.uid.JPEGBaseline8Bit
    file.file_meta.TransferSyntaxUID = syntax or pydicom.uid.ExplicitVRLittleEndian
    for key, value in tags.items():
        setattr(file, key, value)
    buffer = io.BytesIO()
    file.save_as(buffer, enforce_file_format=True)
    return _write(path, buffer.getvalue())


def _write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
