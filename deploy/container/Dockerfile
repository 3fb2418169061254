# Both binaries and nothing to run them with, since they are static. `build-image` lays out the context.
FROM scratch
COPY bin /usr/bin
# A new volume takes its owner from the folder that it covers.
COPY --chown=65532:65532 empty /var/lib/fleetprof
COPY --chown=65532:65532 empty /run/fleetprof
COPY --chown=65532:65532 empty /tmp
USER 65532:65532
ENV PATH=/usr/bin HOME=/tmp
WORKDIR /tmp
EXPOSE 7411/udp
ENTRYPOINT ["fleetprof"]
CMD ["--help"]
