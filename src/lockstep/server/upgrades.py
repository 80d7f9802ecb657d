"""Answers in HTTP/1.1 a request that offers another protocol, as Java's HttpClient does.

httptools takes all that follows such a head for the other protocol, so the body would be lost.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Parser(httptools.HttpRequestParser):
    """Reads such a head again without its offer. The protocol must skip the first reading."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        self._protocol = protocol

    def offers_upgrade(self) -> bool:
        return self.should_upgrade() and self.get_method() != b"CONNECT"

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        parser = self
        while True:
            try:
                return super(Parser, parser).feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not parser.offers_upgrade():
                    raise
                data = parser._plain_head() + data[upgrade.args[0] :]
            # After `Connection: close`, the old one would read no more.
            parser = self._protocol.parser = Parser(self._protocol)

    def _plain_head(self) -> bytes:
        start = self.get_method(), self._protocol.url, self.get_http_version().encode()
        headers = [b"%b: %b\r\n" % x for x in self._protocol.headers if x[0] != b"upgrade"]
        return b"".join([b"%b %b HTTP/%b\r\n" % start, *headers, b"\r\n"])
