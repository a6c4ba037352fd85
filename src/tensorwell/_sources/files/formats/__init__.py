"""One module or package for each outside format, under its name in `signatures.FORMATS`.

Each defines

    def open_format(request: Request, *, option=default, ...) -> Contents

whose keyword-only parameters are the format's options. It imports its library inside functions,
and runs that library's calls within `reading(path)`, so that damage becomes a `FormatError` that
names the file.
"""
