# Debian and not Alpine, because OR-Tools has no wheels for musl.
FROM python:3.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/corepair \
 && /opt/corepair/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/corepair corepair
COPY --from=build /opt/corepair /opt/corepair
ENV PATH=/opt/corepair/bin:$PATH PYTHONUNBUFFERED=1 COREPAIR_BIND=0.0.0.0
USER 10001:10001
# With no database configured, SQLite's file is kept here: mount a volume on it.
WORKDIR /var/lib/corepair
EXPOSE 8000
ENTRYPOINT ["corepair"]
CMD ["serve"]
