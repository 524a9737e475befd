"""A table of labels, or a sample submission, in Parquet."""

import io
from pathlib import Path

import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.loading import limits


def read_cells(file: Path | io.BytesIO, name: str) -> pd.DataFrame:
    """Without the columns that hold files or records. Whole numbers stay exact beside blanks."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(
            f"{name} is a Parquet file, and its reader pyarrow is not installed.\nRun `pip install pyarrow`."
        ) from None
    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            about = table.metadata
            if sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups)) > limits.MAX_RECORD_BYTES:
                raise UserError(
                    f"{name} unpacks to more than {limits.MAX_RECORD_BYTES:,} bytes, too many for a table of labels.\n"
                    "Read its columns in the `table` and `load` of a kit.Competition (docs/competitions.md)."
                )
            kinds = pyarrow.types.is_binary, pyarrow.types.is_large_binary, pyarrow.types.is_struct
            plain = [column.name for column in table.schema_arrow if not any(kind(column.type) for kind in kinds)]
            return table.read(plain).to_pandas(integer_object_nulls=True)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{name} cannot be read as Parquet ({brief(error)}).\nCopy or download it again.") from error
