FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/refab && /opt/refab/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/refab /opt/refab
RUN useradd --uid 10001 --create-home refab && install -d -o refab -g refab -m 0700 /var/lib/refab
ENV PATH=/opt/refab/bin:$PATH REFAB_DATA_DIR=/var/lib/refab
USER refab
WORKDIR /home/refab
ENTRYPOINT ["refab"]
CMD ["--help"]
