# The CPU server. docs/install.md says how to build and run it.
FROM python:3.13-slim-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/lockstep && /opt/lockstep/bin/pip install --no-cache-dir /source

FROM python:3.13-slim-trixie
RUN useradd --uid 1000 --create-home lockstep && install --directory --owner lockstep /cache
COPY --from=build /opt/lockstep /opt/lockstep
# The hub's downloads and the quantised weights both go under XDG_CACHE_HOME.
ENV PATH=/opt/lockstep/bin:$PATH XDG_CACHE_HOME=/cache
USER 1000
WORKDIR /home/lockstep
VOLUME /cache
EXPOSE 8000
# The first start may have to download a model.
HEALTHCHECK --start-period=30m --timeout=10s CMD no_proxy='*' python -c \
  "import urllib.request; urllib.request.urlopen('http://127.0.0.1:${PORT:-8000}/health')"
# That address needs LOCKSTEP_API_KEY, or the argument --no-api-key.
ENTRYPOINT ["lockstep", "serve", "--host", "0.0.0.0"]
