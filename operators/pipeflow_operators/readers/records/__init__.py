"""Files of many records: TFRecord, RecordIO, LMDB and tar."""
