FROM scratch
COPY demo /demo
USER 65534:65534
ENTRYPOINT ["/demo"]
