"""Opening media files with FFmpeg."""

import os
import stat
from typing import Any, BinaryIO

from pipeflow.errors import import_extra

# Playlists and scripts are not among these: FFmpeg would open the files and URLs that they name.
_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,ogg,ivf,obu,h264,hevc,m4v,mxf,nut,yuv4mpegpipe,gif,"
    "apng,av1,bink,dirac,dnxhd,dv,flic,gxf,h261,h263,mjpeg,mpjpeg,nsv,nuv,rm,smk,swf,vc1,vc1test,vvc,wtv,"
    "wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3,amr,wv,"
    "ape,au,dsf,dts,dtshd,iff,ircam,loas,mlp,mpc,mpc8,nistsphere,oma,qcp,shn,sox,tak,truehd,tta,voc,xwma"
)


def open_container(source: str | BinaryIO, format: str | None = None, **options: str) -> Any:
    """A PyAV container of an absolute path or a seekable file. `options` are FFmpeg's."""
    av = import_extra("av", "formats")
    if isinstance(source, str) and not stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError("not a regular file")
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}  # later ones always are
    try:
        return av.open(source, "r", format, options={"format_whitelist": _FORMATS, **options}, **lenient)
    except (av.InvalidDataError, av.ArgumentError, av.EOFError) as error:
        raise ValueError("the file is damaged, or is not audio or video of a supported format") from error
